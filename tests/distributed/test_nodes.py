"""`turnout serve --nnodes`, with two nodes on loopback."""

import socket

from tests.support.engines import greedy, small_llm
from tests.support.ranks import UNCOMPILED_KERNELS, split_server, worker_processes
from tests.support.servers import assert_gone

YARN = '{"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}'


def test_two_nodes_serve_an_overridden_model_and_end_together(tiny):
    folder = tiny("qwen3", max_position_embeddings=32)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        master_port = listener.getsockname()[1]
    flags = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", master_port]
    flags += ["--kernels", UNCOMPILED_KERNELS, "--hf-overrides", YARN]
    options = dict(world_size=4, wait=False, GLOO_SOCKET_IFNAME="lo")
    prompt = "This prompt is longer than the context that the model has without YaRN."

    with (
        split_server(folder, *flags, "--node-rank", 0, **options) as head,
        split_server(folder, *flags, "--node-rank", 1, "--headless", **options) as other,
    ):
        overrides = dict(rope_scaling=dict(rope_type="yarn", factor=4.0))
        llm = small_llm(
            folder, kernels=UNCOMPILED_KERNELS, hf_overrides=overrides, max_model_len=None
        )
        expected = llm.generate(prompt, greedy(12))[0].outputs[0]
        head.wait()
        reply = head.complete(prompt, extra_body=dict(return_token_ids=True, ignore_eos=True))
        assert reply.choices[0].token_ids == expected.token_ids
        assert head.client.models.list().data[0].max_model_len == 128

        workers = worker_processes(head.process) + worker_processes(other.process)
        assert len(workers) == 3
        head.process.terminate()
        assert (head.process.wait(60), other.process.wait(60)) == (0, 0)
        assert_gone(workers)
        assert "error" not in (head.log + other.log).lower()
