"""How `turnout serve` reads vLLM's commands. tests/server starts it."""

import re

import pytest


@pytest.fixture
def serve(turnout, monkeypatch):
    """Runs `turnout serve` up to the start, and returns its two configs and its errors."""

    def run(command, *more):
        configs = [None, None]

        def record_configs(*arguments):
            configs[:] = arguments

        monkeypatch.setattr("turnout.server.run.serve", record_configs)
        status, _, errors = turnout("serve", *command.split(), *more)
        assert (status == 0) == (configs[0] is not None)
        return *configs, errors

    return run


def test_vllms_command_works_as_it_is(serve):
    name = "Qwen/Qwen3-VL-4B-Instruct"
    engine, server, errors = serve(
        f"{name} --tensor-parallel-size 1 --limit-mm-per-prompt.video 0 --port 8090"
    )
    assert (engine.model, engine.limit_mm_per_prompt, errors) == (name, {"video": 0}, "")
    assert (server.host, server.port, server.served_model_name) == ("127.0.0.1", 8090, [name])
    assert not (server.api_key or server.allowed_media_domains or server.allowed_origins)
    assert engine.allowed_local_media_path is None


def test_flags_for_what_needs_no_flag_are_accepted(serve):
    flags = "-tp 1 --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3"
    flags += " --trust-remote-code --disable-log-requests --tokenizer m/ --nnodes 1"
    flags += " --tokenizer-revision main"
    flags += " --mamba-cache-mode align --mamba-ssm-cache-dtype float32"
    engine, _, errors = serve(f"--model m {flags}")
    assert (engine, errors) == (serve("m")[0], "")


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ("--max_model_len 32K", "max_model_len", 32768),
        ("--max-model-len=25.6k", "max_model_len", 25600),
        ("--max-model-len -1", "max_model_len", None),
        ("--no-enable-prefix-caching", "enable_prefix_caching", False),
        ("--language-model-only", "language_model_only", True),
        (
            '--limit-mm-per-prompt.video=0 --limit-mm-per-prompt {"image":1}',
            "limit_mm_per_prompt",
            dict(image=1, video=0),
        ),
        ("--mm_processor_kwargs.max_pixels 4096", "mm_processor_kwargs", dict(max_pixels=4096)),
        (
            "-cc.custom_ops+ none,+rms_norm",
            "compilation_config",
            dict(custom_ops=["none", "+rms_norm"]),
        ),
        ("-O.custom_ops+ none -O2", "compilation_config", dict(custom_ops=["none"])),
        ('-O {"custom_ops":["none"]}', "compilation_config", dict(custom_ops=["none"])),
        ("--device-memory-utilization 0.5", "gpu_memory_utilization", 0.5),
        (
            "--hf-overrides.text_config.rope_parameters.factor 4",
            "hf_overrides",
            dict(text_config=dict(rope_parameters=dict(factor=4))),
        ),
        ('-cc {"a":{"b":1,"c":2}} -cc.a.c 3', "compilation_config", dict(a=dict(b=1, c=3))),
        ("--kernels -triton_hopper", "kernels", "-triton_hopper"),
    ],
)
def test_vllms_spellings(serve, flags, name, value):
    assert getattr(serve(f"m {flags}")[0], name) == value


def test_the_last_of_a_repeated_flag_holds_and_no_key_is_shown(serve):
    engine, server, errors = serve(
        "m --api-key s3cret --api_key k1 k2 --port 1 --port=2 -tp 2 -tp 1"
    )
    assert (server.api_key, server.port) == (["k1", "k2"], 2)
    assert errors.count("is given more than once") == 3
    assert "s3cret" not in errors + repr(server) + repr(engine)


def test_vllms_key_variable_guards_the_server(serve, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "kept")
    assert (serve("m")[1].api_key, serve("m --api-key given")[1].api_key) == (["kept"], ["given"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_line_overrules_a_config_file(serve, tmp_path, encoding):
    lines = [
        "model: modèle",
        "port: 1",
        "max_model_len: 4k",
        "enforce-eager: true",
        "enable-prefix-caching: false",
    ]
    lines += [
        "served-model-name: [a, b]",
        "limit-mm-per-prompt: {image: 2}",
        "enable-auto-tool-choice: true",
        "seed:",
    ]
    lines.append("verbose: true")
    path = tmp_path / "serve.yaml"
    path.write_text("\r\n".join(lines), encoding=encoding)
    engine, server, errors = serve("--port 2 --max-model-len auto --config", path)
    assert engine.model == "modèle"
    assert server.port == 2
    assert server.served_model_name == ["a", "b"]
    assert errors == ""
    assert engine.max_model_len is None
    assert engine.enforce_eager is True
    assert engine.enable_prefix_caching is False
    assert (engine.limit_mm_per_prompt, server.access_log) == ({"image": 2}, True)


def test_a_config_file_may_spell_out_a_default_that_has_no_flag(serve, tmp_path):
    path = tmp_path / "serve.yaml"
    path.write_text("verbose: false\ntrial: true")
    assert serve("m --config", path) == serve("m")


def test_sampling_defaults_can_be_overridden_or_set_aside(serve):
    override = "m --override-generation-config.temperature 0.1"
    override += " --override-generation-config.max_new_tokens 9"
    assert serve(override)[0].override_generation_config == dict(temperature=0.1, max_new_tokens=9)
    assert serve("m --generation-config vllm")[0].generation_config == "vllm"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("", "MODEL"),
        ("m --pipeline-parallel-size 2", "pipeline_parallel_size=2 is not supported"),
        ("m --tensor-parallel-size 0", "tensor_parallel_size must be an integer of at least 1"),
        ("m --enable-lora", "--enable-lora (see turnout serve --help)"),
        ("m -O7", "optimization_level must be an integer from 0 to 3"),
        ("m --max-model-length 5", "did you mean --max-model-len?"),
        ("m --rope-scaling {}", "give it as a key of hf_overrides"),
        ("m --max-cudagraph-capture-size many", "not a whole number"),
        ("m --attention-config.use_non_causal true", "use_non_causal is not supported"),
        ("m -ac.use_prefill_query_quantization true", "query_quantization is not supported"),
        ("m --structured-outputs-config.disable_any_whitespace true", "disable_any_whitespace"),
        ("m --quantization-config.linear.weight fp8", "quantization_config is not supported"),
        ("m --logprobs-mode processed_logprobs", "only 'raw_logprobs' is"),
        ("m --trust-request-chat-template", "trust_request_chat_template=True is not supported"),
        ("m --no-trust-request-mm-kwargs", "trust_request_mm_kwargs=False is not supported"),
        ("m --ssl-cert-reqs 2", "--ssl-cert-reqs"),
        ("m --api-server-count 0", "api_server_count must be"),
        ("m --revision v1 --tokenizer-revision v2", "only 'v1' is"),
        ("m --headless", "headless needs a node_rank above 0"),
        ("m -tp 2 --nnodes 2 --node-rank 2", "must be below nnodes"),
        ("m -tp 3 --nnodes 2", "must be a multiple of nnodes (2)"),
        ("m extra", "unrecognized arguments: extra"),
        ("m --tool-call-parser mistral", "mistral"),
        ("m --port 70000", "port must be"),
        ("m --api-key=", "api_key"),
        ("m --host=", "host is empty"),
        ("m --ssl-certfile=", "ssl_certfile is empty"),
        ("m --max-model-len lots", "not a whole number"),
        ("m --limit-mm-per-prompt.video", "needs a value"),
        ("m --limit-mm-per-prompt.vidoe 0", "'vidoe'"),
        ("m --override-generation-config.temperature -1", "temperature"),
        ("m --allowed-local-media-path ./nowhere", "not a folder"),
        ("m --chat-template ./nowhere", "cannot read the chat template"),
        ("m --chat-template {{messages", "not valid Jinja"),
        ("m --config ./nowhere", "cannot read"),
    ],
)
def test_a_bad_command_is_one_line_that_names_the_cause(serve, command, cause):
    engine, _, errors = serve(command)
    assert (engine, errors.count("\n")) == (None, 1)
    assert cause in errors


@pytest.mark.parametrize("level", ["-O2", "-O=2", "-O 2", "--optimization-level 2"])
def test_flags_that_tune_vllm_are_named_in_one_line(serve, level):
    flags = f"{level} --attention-backend FLASHINFER --cudagraph-capture-sizes 1 2 4 -asc 2"
    flags += " -cc.pass_config.fuse_attn_quant true --no-enable-chunked-prefill"
    flags += " --load-format fastsafetensors"
    _, server, errors = serve(f"m {flags}")
    assert server == serve("m")[1]
    (line,) = errors.splitlines()
    assert set(line.partition("have no effect here: ")[2].split(", ")) == {
        "--optimization-level",
        "--attention-backend",
        "--cudagraph-capture-sizes",
        "--api-server-count",
        "--compilation-config.pass_config",
        "--enable-chunked-prefill",
        "--load-format",
    }


def test_a_config_file_may_tune_vllm_and_override_the_model_s_config(serve_from_file):
    engine, _, errors = serve_from_file(
        "optimization_level: 3\ncudagraph-capture-sizes: [1, 2]\ndownload-dir: /data\n"
        "hf-overrides:\n  rope_scaling: {rope_type: yarn, factor: 4.0}\n"
    )
    assert engine.hf_overrides == dict(rope_scaling=dict(rope_type="yarn", factor=4.0))
    assert engine.download_dir == "/data"
    assert errors.endswith("here: --optimization-level, --cudagraph-capture-sizes\n")


BAD_VALUES = {
    "-pp 2": "pipeline_parallel_size=2",
    "--block-size 24": "power of two",
    "--limit-mm-per-prompt.vidoe 0": "'vidoe'",
    "-cc.custom_ops+ all,none": "not both",
    "--port 70000": "port must be",
    "--ssl-certfile ./nowhere": "cannot use the certificate",
    "--chat-template ./nowhere": "cannot read the chat template",
    "--response-role bot": "response_role='bot'",
    "--quantization gguf": "'gguf' is not supported",
    "--kernels rope=nothing": "nothing",
    "--device tpu": "'tpu' is not supported",
}
MALFORMED = {
    "--hf-token s3cret": "set the variable HF_TOKEN",
    "--enable-lora": "flag --enable-lora",
    "--max-num-seqs": "--max-num-seqs: expected one argument",
    "--max-model-len lots": "'lots' is not a whole number",
    "--media-io-kwargs.video": "needs a value",
    "--dtype int3": "invalid choice: 'int3'",
    "--enforce-eager=1": "takes no value",
    "--config {file}": "there is no flag --prot",
    "": "--seed: 'x' is not a whole number",  # also in the file
}


@pytest.mark.parametrize("causes", [BAD_VALUES, BAD_VALUES | MALFORMED])
def test_a_start_reports_all_its_bad_flags_at_once(serve, tmp_path, causes):
    path = tmp_path / "serve.yaml"
    path.write_text("prot: 1\nseed: x\n")
    errors = serve("m " + " ".join(causes).format(file=path))[2]
    lines = errors.splitlines()
    assert len(lines) == len(causes)
    for cause in causes.values():
        assert sum(cause in line for line in lines) == 1, cause
    assert "s3cret" not in errors


@pytest.mark.parametrize(
    ("text", "cause"), [("prot: 1", "--prot"), ("a: [", "line 1"), ("- port", "must map flags")]
)
def test_a_bad_config_file_is_named(serve, tmp_path, text, cause):
    path = tmp_path / "serve.yaml"
    path.write_text(text)
    errors = serve("m --config", path)[2]
    assert cause in errors
    assert str(path) in errors


@pytest.fixture
def serve_from_file(serve, tmp_path):
    def run(text):
        path = tmp_path / "serve.yaml"
        path.write_text(text)
        return serve("m --config", path)

    return run


@pytest.mark.parametrize(
    "line",
    [
        "api-key: #Xy7",
        "api-key:",
        "api_key: null",
        "api-key: ~",
        "api-key: []",
        "api-key: ''",
        "api-key: !Xy7",
        "api-key: !Xy7 more",
        "api-key: &Xy7",
        "api-key: *Xy",
        "api-key: {Xy7}",
        "api-key:\n  - #Xy7",
        "api-key: [good, null]",
        "api-key: good\napi-key: #Xy7",
        "api-key: 'Xy7",
        "ssl-certfile: #Xy7",
    ],
)
def test_a_key_that_yaml_would_lose_refuses_the_start(serve_from_file, line):
    engine, _, errors = serve_from_file(f"port: 1\n{line}\n")
    assert (engine, errors.count("\n")) == (None, 1)
    assert "Xy7" not in errors


@pytest.mark.parametrize("value", ["", " "])
def test_an_empty_key_variable_refuses_the_start(serve, monkeypatch, value):
    monkeypatch.setenv("VLLM_API_KEY", value)
    assert "VLLM_API_KEY is empty" in serve("m")[2]
    assert serve("m --api-key given")[1].api_key == ["given"]


@pytest.mark.parametrize(
    "text",
    [
        "012345",
        "3.10",
        "1e3",
        "0x1F",
        "1_000",
        "12:30",
        "no",
        "True",
        "2026-01-02",
        ".inf",
        "-abc",
        "--",
        "a#b",
    ],
)
def test_yaml_never_retypes_a_string_setting(serve_from_file, text):
    engine, server, _ = serve_from_file(
        f"revision: {text}\napi-key: {text}\nserved-model-name: [first, {text}]"
    )
    assert engine.revision == text
    assert server.api_key == [text]
    assert server.served_model_name == ["first", text]


def test_a_config_file_may_have_dotted_keys_and_anchors(serve_from_file):
    lines = [
        "limit-mm-per-prompt: {image: 2}",
        "limit_mm_per_prompt.video: 0",
        "<<: {port: &n 1_000}",
        "seed: *n",
    ]
    engine, server, errors = serve_from_file("\n".join(lines))
    assert engine.limit_mm_per_prompt == dict(image=2, video=0)
    assert engine.seed == 1000
    assert server.port == 1000
    assert errors == ""


def test_a_nested_value_is_a_number_only_as_in_json(serve_from_file):
    server = serve_from_file(
        "default-chat-template-kwargs: {a: 012345, b: 12:30, c: 1e-1, d: [no, '7', 7]}"
    )[1]
    assert server.default_chat_template_kwargs == dict(
        a="012345", b="12:30", c=0.1, d=[False, "7", 7]
    )


def test_a_key_of_two_dashes_never_opens_the_server(serve):
    server = serve("m --api-key=--")[1]  # only some versions of argparse keep it
    assert server is None or server.api_key == ["--"]


def test_an_origin_may_end_in_a_slash(serve):
    assert serve("m --allowed-origins http://app.example/")[1].allowed_origins == [
        "http://app.example"
    ]


def test_a_second_config_file_adds_to_the_first(serve, tmp_path):
    (tmp_path / "keys.yaml").write_text("api-key: kept\nport: 1")
    (tmp_path / "more.yaml").write_text("port: 2")
    server = serve("m --config", tmp_path / "keys.yaml", "--config", tmp_path / "more.yaml")[1]
    assert (server.api_key, server.port) == (["kept"], 2)


@pytest.mark.parametrize(
    "words",
    [
        ["--api-key", "-s3cret"],
        ["--api-key", "a", "-nXs3cret"],
        ["--hf_token", "--Xs3cret"],
        ["--api-key s3cret"],
        ["--api-key:s3cret"],
        ["--api-keys3cret"],
        ["--api-key=a", "s3cret"],
        ["--port 1 --api-key s3cret"],
    ],
)
def test_a_misplaced_key_is_refused_and_not_quoted(serve, words):
    _, server, errors = serve("m", *words)
    assert server is None
    assert "s3cret" not in errors


def test_a_key_before_the_command_is_refused_and_not_quoted(turnout):
    status, _, errors = turnout("--api-key", "s3cret", "serve", "m")
    assert status == 2
    assert "the command must come before its flags" in errors
    assert "s3cret" not in errors


@pytest.mark.parametrize("text", ["api-key: *s3cret", "{api-key:s3cret, port: 1}"])
def test_a_key_that_yaml_misreads_is_refused_and_not_quoted(serve_from_file, text):
    _, server, errors = serve_from_file(text)
    assert server is None
    assert "s3cret" not in errors


def test_flags_may_follow_a_key(serve):
    engine, server, _ = serve("m --api-key a b -tp 2 --api-key=-c --max_num_seqs 3")
    assert (server.api_key, engine.tensor_parallel_size, engine.max_num_seqs) == (["-c"], 2, 3)


def test_variables_that_change_replies_or_tighten_limits_are_refused(serve, monkeypatch, tmp_path):
    refused = dict(
        VLLM_BATCH_INVARIANT="1",
        VLLM_USE_MODELSCOPE="True",
        VLLM_MAX_IMAGE_PIXELS="1000000",
        VLLM_MEDIA_URL_ALLOW_REDIRECTS="never",
        VLLM_LOG_STATS_INTERVAL="often",
    )
    harmless = dict(VLLM_STRICT_QUANT_SCHEME="0", VLLM_MAX_N_SEQUENCES="256", VLLM_PORT="tcp://a")
    for name, value in (refused | harmless).items():
        monkeypatch.setenv(name, value)
    assert sorted(re.findall(r"VLLM_\w+", serve("m")[2])) == sorted(refused)
    assert "MODELSCOPE" not in serve(str(tmp_path))[2]


def test_a_variable_turns_redirects_off(serve, monkeypatch):
    assert serve("m")[1].follow_media_redirects
    monkeypatch.setenv("VLLM_MEDIA_URL_ALLOW_REDIRECTS", "0")
    assert not serve("m")[1].follow_media_redirects
