"""The parts of start-up. `LLMEngine` and `Worker` (engine/worker.py) call them in this order.

Worker.__init__      model_setup.py   describes the model from its config, with precision.py,
                                      quantization.py and activation_groups.py
                     memory.py        divides the device's memory, with media_memory.py
Worker.start         trial.py         checks and times the kernels
                     loading.py       loads the weights; the KV cache and the graphs follow
LLMEngine.make_core  warm_up.py       runs a first request on a GPU
"""
