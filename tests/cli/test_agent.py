"""`launch agent`, with a stand-in for each program that reports how it was started."""

import json
import os
import subprocess
import sys
import tomllib

import pytest
from click.testing import CliRunner

from launcher.cli.main import launch
from launcher.cli.running import RunningServer

KEY = 'hunter2"\\'
URL = "http://127.0.0.1:9"


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch):
    """Put the stand-ins on the PATH, and answer for a server whose default model only embeds."""
    for name in ("claude", "codex", "opencode"):
        report = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
        (tmp_path / name).write_text(f"#!{sys.executable} -S\n{report}")
        (tmp_path / name).chmod(0o755)
    contexts = {"embed": 512, "coder": 65536, "small": 8192}
    tasks = {name: "embed" if name == "embed" else "generate" for name in contexts}
    documents = {
        "status": {
            "state": "ok",
            "models": [{"name": name, "context": context} for name, context in contexts.items()],
        },
        "plan": {
            "models": {
                name: {"default": name == "embed", "task": task, "settings": {}}
                for name, task in tasks.items()
            }
        },
    }

    def run_instead(program, command, environ):
        print(subprocess.check_output([program, *command[1:]], env=environ, text=True))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    monkeypatch.setenv("LAUNCH_SERVER__API_KEY", KEY)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "the user's own")
    monkeypatch.setattr(RunningServer, "document", lambda _, name: documents[name])
    monkeypatch.setattr(os, "execve", run_instead)
    monkeypatch.setattr("signal.signal", lambda *_: None)


def invoke(name, *words, env=None):
    return CliRunner().invoke(launch, ["agent", name, "--port", "9", *words], env=env)


def start(name, *words, env=None):
    arguments, environ = json.loads(invoke(name, *words, env=env).stdout)
    assert "hunter2" not in " ".join(arguments)
    return arguments, environ


def test_claude_gets_the_model_the_context_and_the_key_but_not_the_users_own():
    arguments, environ = start("claude", "--", "--print", "--model", "x")
    assert arguments[2:] == ["--print", "--model", "x"]
    assert json.loads(arguments[1])["env"]["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "65536"
    assert (environ["ANTHROPIC_BASE_URL"], environ["ANTHROPIC_AUTH_TOKEN"]) == (URL, KEY)
    assert environ["ANTHROPIC_MODEL"] == environ["ANTHROPIC_DEFAULT_HAIKU_MODEL"] == "coder"
    assert "ANTHROPIC_API_KEY" not in environ


def test_codex_gets_a_provider_that_reads_the_key_from_a_variable():
    arguments, environ = start("codex", env={"HTTP_PROXY": URL, "no_proxy": "example"})
    config = tomllib.loads("\n".join(arguments[1::2]))
    provider = config["model_providers"][config["model_provider"]]
    assert (config["model"], config["model_context_window"]) == ("coder", 65536)
    assert (provider["base_url"], environ[provider["env_key"]]) == (f"{URL}/v1", KEY)
    assert environ["NO_PROXY"] == "example,127.0.0.1"


def test_opencode_gets_a_config_that_is_json_once_the_key_is_pasted_in():
    inherited = {"OPENCODE_CONFIG_CONTENT": '{"permission": "ask"}'}
    _, environ = start("opencode", "--model", "small", env=inherited)
    text = environ["OPENCODE_CONFIG_CONTENT"]
    config = json.loads(text.replace("{env:LOCAL_MODEL_API_KEY}", environ["LOCAL_MODEL_API_KEY"]))
    provider, _, model = config["model"].partition("/")
    assert config["provider"][provider]["options"]["apiKey"] == KEY
    limit = config["provider"][provider]["models"][model]["limit"]
    assert (limit, config["permission"]) == ({"context": 8192, "output": 2048}, "ask")


@pytest.mark.parametrize("name", ["claude", "codex"])
def test_what_is_printed_has_no_key_and_does_the_same_in_a_shell(name):
    script = invoke(name, "--print", "--", "it's").stdout
    assert "hunter2" not in script
    arguments, environ = json.loads(subprocess.check_output(["/bin/sh", "-c", script]))
    expected_arguments, expected_environ = start(name, "--", "it's")
    assert arguments == expected_arguments
    for variable in {*environ, *expected_environ}:
        if variable.startswith(("ANTHROPIC", "CLAUDE", "LOCAL_MODEL")):
            assert environ.get(variable) == expected_environ.get(variable)


def test_a_short_context_a_wrong_model_and_a_missing_program_are_named(tmp_path):
    assert "a context of 8,192 tokens" in invoke("codex", "--model", "small").stderr
    assert "Use coder or small" in invoke("codex", "--model", "embed").stderr
    missing = invoke("codex", env={"PATH": str(tmp_path / "empty")})
    assert "npm install -g @openai/codex" in str(missing.exception)
