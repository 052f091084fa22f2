"""The engine: schedules requests, manages the KV cache, and runs the model.

A step is `EngineCore.step` in core.py, which goes through these modules:

    scheduler.py          chooses the tokens, with blocks from kv_cache/manager.py
    inputs.py             turns them into arrays
    model_runner.py       runs the model, eagerly or through graphs.py, on sequence_states.py
    sampling_metadata.py  gathers the sampling parameters
    sampler.py            samples

Start-up begins in `LLMEngine` (llm_engine.py). It constructs a `Worker` (worker.py), calls
`Worker.start` for a model runner, and makes the core. The parts of each stage are in startup/.
"""
