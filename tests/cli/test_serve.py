"""How `turnout serve` reads vLLM's commands. tests/server starts it."""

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
    flags += " --trust-remote-code --mm-encoder-tp-mode data --mm-processor-cache-gb 0"
    flags += " --disable-log-requests --tokenizer m/"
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
