"""[defaults] and model.chat_template: from their sources to what a request runs with."""

import json
import shlex
import shutil

import pytest

from launcher import Generator, SettingsError, explain
from launcher.reports.export import export
from launcher.settings.config import config_layers
from launcher.settings.layers import environment_layers
from launcher.settings.merge import merge
from launcher.settings.profiles import Header, load_profile
from launcher.settings.saving import save_profile
from launcher.settings.tables import find_tables
from launcher.text.processor import Processor
from server.api.routes import GENERATING
from tests.support.bodies import CHAT, MESSAGES, prepare
from tests.support.plans import plan_for

SAMPLING = {
    "temperature": 0.7,
    "top_p": 0.9,
    "top_k": 30,
    "min_p": 0.05,
    "presence_penalty": 1.5,
    "frequency_penalty": 0.25,
    "repetition_penalty": 1.1,
    "thinking_budget": 100,
}
TEMPLATE = (
    "{{ messages[-1].content }}|{{ enable_thinking }}|{{ reasoning_effort }}|{{ keepTurns }}\r\n"
)


def keyed(**defaults):
    return {f"defaults.{name}": value for name, value in defaults.items()}


def processor_for(model, settings):
    plan = plan_for(model, settings)
    return Processor.from_settings(model, plan.fit.model_spec, plan.settings)


@pytest.fixture
def template(tmp_path):
    path = tmp_path / "my template.jinja"
    path.write_text(TEMPLATE, encoding="utf-8-sig", newline="")
    return {"model.chat_template": str(path)}


def with_generation_config(tiny, tmp_path, **config):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(config))
    return folder


def test_every_protocol_takes_the_defaults_and_a_request_overrides_them(tiny):
    processor = processor_for(tiny(), keyed(**SAMPLING, max_tokens=9))
    for route in GENERATING:
        silent = prepare(processor, route)
        assert (vars(silent.sampling).items() >= SAMPLING.items(), silent.max_tokens) == (True, 9)
        own = prepare(processor, route, temperature=0, top_k=-1, max_tokens=20)
        assert (own.sampling.temperature, own.sampling.top_k, own.max_tokens) == (0, 0, 20)
    assert prepare(processor, MESSAGES, max_tokens=0).max_tokens == 0


def test_explain_shows_the_models_values_beneath_the_users(tiny, tmp_path):
    config = {"do_sample": True, "top_p": 0.8, "top_k": 20.0, "min_p": 0.1}
    folder = with_generation_config(tiny, tmp_path, **config)
    plan = plan_for(folder, keyed(top_p=0.5, min_p="auto"))
    rows = explain(plan)["settings"]
    sources = {
        name: (rows[f"defaults.{name}"]["value"], rows[f"defaults.{name}"]["where"])
        for name in ("temperature", "top_p", "top_k", "min_p")
    }
    assert sources == {
        "temperature": (1, "do_sample in generation_config.json"),
        "top_p": (0.5, "--top-p"),
        "top_k": (20, "generation_config.json"),
        "min_p": (0.1, "generation_config.json"),
    }
    overridden = {"value": 0.8, "layer": "model", "where": "generation_config.json"}
    assert rows["defaults.top_p"]["overrides"] == [overridden]
    applied = Processor.from_settings(folder, plan.fit.model_spec, plan.settings).sampling_defaults
    assert applied == {name: value for name, (value, _) in sources.items()}


@pytest.mark.parametrize(("do_sample", "temperature"), [(False, 0), (True, 0.6), (None, 0.6)])
def test_a_model_that_turns_sampling_off_is_greedy(tiny, tmp_path, do_sample, temperature):
    folder = with_generation_config(tiny, tmp_path, do_sample=do_sample, temperature=0.6)
    assert plan_for(folder).settings.defaults.temperature == temperature


def test_a_models_value_that_would_fail_every_request_is_left_out(tiny, tmp_path):
    wrong = {"repetition_penalty": 0, "top_p": 95, "min_p": [0.1], "do_sample": "false"}
    plan = plan_for(with_generation_config(tiny, tmp_path, **wrong, top_k=20))
    assert plan.settings.defaults.model_dump(exclude_none=True) == {"top_k": 20}
    for name, value in wrong.items():
        assert f"{name} = {value!r} in generation_config.json is ignored" in " ".join(plan.warnings)


@pytest.mark.parametrize(
    ("defaults", "cases"),
    [
        (
            {"chat_template_kwargs": {"enable_thinking": False, "keepTurns": 2}},
            [
                ({}, "False|none|2"),
                ({"enable_thinking": True}, "True||2"),
                ({"reasoning_effort": "high"}, "True|high|2"),
                ({"chat_template_kwargs": {"keepTurns": 3}}, "False|none|3"),
            ],
        ),
        (
            {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": True}},
            [
                ({}, "True|low|"),
                ({"reasoning_effort": "high"}, "True|high|"),
                ({"reasoning_effort": "none"}, "False|none|"),
                ({"thinking": {"type": "disabled"}}, "False|none|"),
            ],
        ),
        (
            {"reasoning_effort": "none"},
            [({}, "False|none|"), ({"enable_thinking": True}, "True||")],
        ),
    ],
)
def test_what_a_request_says_about_thinking_beats_every_default(tiny, template, defaults, cases):
    processor = processor_for(tiny(), keyed(**defaults) | template)
    for fields, expected in cases:
        (prompt,) = prepare(processor, CHAT, **fields).prompts
        assert processor.decode(prompt.tokens) == f"Hi|{expected}"


@pytest.mark.parametrize(
    ("text", "kwargs", "message"),
    [
        (None, None, "model.chat_template: there is no such file"),
        ("{% if %}", None, "model.chat_template: not even a greeting"),
        ("", None, "model.chat_template: "),
        ("plain words", None, "would not contain the user's message"),
        (TEMPLATE, {"tokenize": True}, "may not set tokenize"),
        (TEMPLATE, "{enable_thinking: false}", "it is not JSON"),
    ],
)
def test_what_would_fail_every_chat_stops_the_start(tiny, tmp_path, text, kwargs, message):
    path = tmp_path / "chat.jinja"
    if text is not None:
        path.write_text(text)
    settings = {"model.chat_template": str(path), "defaults.chat_template_kwargs": kwargs or "none"}
    with pytest.raises(SettingsError, match=message):
        processor_for(tiny(), settings)


def test_files_keep_the_spelling_of_template_variables_and_each_model_has_its_own(tmp_path):
    (path := tmp_path / "models.toml").write_text(
        '[defaults]\ntemperature = 0.7\nreasoning-effort = "none"\n'
        "[defaults.chat_template_kwargs]\nkeep-Turns = { last = 2 }\n"
        '[models.a]\nname = "org/a"\n'
        '[models.b]\nname = "org/b"\ndefaults.temperature = 0\ndefaults.chat_template_kwargs = {}\n'
    )
    first, second = (
        table.resolved.settings.defaults.model_dump(exclude_none=True)
        for table in find_tables(config_layers(path, False, {}))
    )
    variables = {"keep-Turns": {"last": 2}}
    assert first == {
        "temperature": 0.7,
        "reasoning_effort": "none",
        "chat_template_kwargs": variables,
    }
    assert second == first | {"temperature": 0, "chat_template_kwargs": {}}


def test_defaults_survive_a_saved_profile_and_exported_variables(tmp_path):
    values = keyed(chat_template_kwargs={"a": None, "B": "it's"}, reasoning_effort="none", top_k=3)
    plan = plan_for(None, values)
    save_profile(tmp_path / "saved.toml", load_profile("cpu"), Header(), values)
    words = shlex.split(export(plan, "env"), comments=True)
    environ = dict(word.split("=", 1) for word in words if word.startswith("LAUNCH_DEFAULTS"))
    for layers in ([load_profile(str(tmp_path / "saved.toml")).layer], environment_layers(environ)):
        assert merge(layers).settings.defaults == plan.settings.defaults


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("mlx-lm", ["--temp 0.7", "--max-tokens 9", '--chat-template "$(cat ', "# - model.idle"]),
        ("llama.cpp", ["--temp 0.7", "--sleep-idle-seconds 60", "# - defaults.max_tokens (9)"]),
        (
            "vllm",
            ["""-config '{"temperature": 0.7}'""", """-kwargs '{"enable_thinking": false}'"""],
        ),
        ("vllm-mlx", ["--default-temperature 0.7", "# - model.chat_template"]),
        ("mlxcel", ["# - defaults.temperature (0.7)", "# - defaults.reasoning_effort (none)"]),
    ],
)
def test_export_passes_what_a_target_has_a_flag_for_and_names_the_rest(template, target, expected):
    settings = keyed(temperature=0.7, max_tokens=9, reasoning_effort="none")
    command = export(plan_for(None, settings | template | {"model.idle_timeout": 60}), target)
    assert [part for part in expected if part not in command] == []


@pytest.mark.e2e
def test_the_python_api_takes_the_defaults(tiny):
    generator = Generator(plan_for(tiny(), keyed(temperature=1.5, max_tokens=5)))

    def answer(**options):
        return "".join(generator.stream("Hello", seed=1, **options))

    assert answer() == answer(temperature=1.5, max_tokens=5)
    assert answer(temperature=0) != answer() != answer(max_tokens=30)
