"""Configs, tokenizer files and templates as editors save them, and with values that people type."""

import json
import shutil

import pytest

from launcher.checkpoint.files import INDEX
from launcher.engine.sizing.config import UNSTATED_CONTEXT, context_limit
from launcher.errors import LaunchError
from launcher.text.processor import Processor
from tests.engine.test_changed_folders import write_adapter
from tests.engine.test_folders import HELLO, assert_generates_as, edit, shard
from tests.engine.test_parity import ask, prompt
from tests.support.models import END, TEMPLATE
from tests.support.plans import engine_for, plan_for, run, tokens_of


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


@pytest.fixture
def processor_of(tiny):
    return lambda folder: Processor(folder, plan_for(tiny()).fit.model_spec, False)


def hello(processor):
    return processor.encode_chat(HELLO, 100).tokens


def save_again(path, encoding="utf-8-sig", newline="\n"):
    path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline=newline)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r\n")]
)
def test_every_text_file_saved_on_windows(tiny, folder, processor_of, encoding, newline):
    shard(folder)
    shutil.copy(tiny(seed=1) / "model.safetensors", folder)  # so the index must be understood
    edit(folder / "generation_config.json", eos_token_id=300, temperature=0.5)
    edit(folder / "special_tokens_map.json", eos_token="<|end|>")
    edit(folder / "added_tokens.json")
    edit(folder / "hf_quant_config.json")
    assert (folder / INDEX).exists()
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        save_again(path, encoding, newline)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    processor = assert_generates_as(folder, tiny())
    assert hello(processor) == hello(processor_of(tiny()))
    assert processor.stop_tokens == {300, END}
    assert plan_for(folder).settings.defaults.temperature == 0.5
    assert before == {path: path.read_bytes() for path in folder.iterdir()}


def test_a_byte_order_mark_in_an_adapters_config(tiny, tmp_path):
    def completion(adapter):
        engine = engine_for(tiny(), {"model.adapter": str(adapter)})
        return tokens_of(run(engine, [ask(0, prompt(9), 6)])[0])

    marked = write_adapter(tmp_path / "marked", tiny())
    save_again(marked / "adapter_config.json")
    assert completion(marked) == completion(write_adapter(tmp_path / "plain", tiny()))


def test_a_byte_order_mark_that_a_converter_copied_into_the_json(tiny, folder, processor_of):
    (folder / "chat_template.jinja").unlink()
    edit(folder / "tokenizer_config.json", chat_template=f"\ufeff{TEMPLATE}")
    assert hello(processor_of(folder)) == hello(processor_of(tiny()))


def test_a_byte_order_mark_in_a_named_template(folder, processor_of):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(TEMPLATE, "utf-8-sig")
    assert processor_of(folder).tokenizer.get_chat_template("tool_use") == TEMPLATE


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", b'{"a": 1,}', "as JSON"),
        ("hf_quant_config.json", b"", "as JSON"),
        ("tokenizer.json", b"version https://git-lfs", "as JSON"),
        ("tokenizer_config.json", b"[]", "holds no JSON object"),
        ("special_tokens_map.json", b"{", "as JSON"),
        ("chat_template.jinja", "caf\xe9 au lait".encode("latin-1"), "is not UTF-8"),
    ],
)
def test_a_damaged_file_is_named(folder, name, content, cause):
    (folder / name).write_bytes(content)
    with pytest.raises(LaunchError, match=f"{folder / name} {cause}"):
        Processor(folder, plan_for(folder).fit.model_spec, False)


@pytest.mark.parametrize("content", [b"[]", b'{"by": "Andr\xe9"}'])
def test_a_generation_config_that_would_stop_mlx_lm_is_ignored(tiny, folder, caplog, content):
    (folder / "generation_config.json").write_bytes(content)
    assert_generates_as(folder, tiny())
    assert "generation_config.json" in caplog.text


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("stated", ["100", ["100", END], 100.0])
def test_an_end_token_in_quotes_or_as_a_float(folder, processor_of, name, stated):
    edit(folder / name, eos_token_id=stated)
    assert processor_of(folder).stop_tokens == {100, END}


@pytest.mark.parametrize("stated", ["<|end|>", [[100]], 1.5])
def test_an_end_token_that_is_no_number_is_named(folder, processor_of, stated):
    edit(folder / "generation_config.json", eos_token_id=stated)
    with pytest.raises(LaunchError, match=r"eos_token_id in \S+generation_config.json is"):
        processor_of(folder)


@pytest.mark.parametrize("blank", ["", "\n", "\ufeff"])
def test_an_empty_template_hides_no_other(tiny, folder, processor_of, caplog, blank):
    (folder / "chat_template.jinja").write_text(blank, encoding="utf-8")
    assert not processor_of(folder).tokenizer.chat_template.strip()
    edit(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    assert hello(processor_of(folder)) == hello(processor_of(tiny()))
    assert "chat_template.jinja is empty" in caplog.text


@pytest.mark.parametrize("pattern", ["tokenizer*", "tokenizer.json"])
def test_the_plan_says_that_there_is_no_tokenizer(tiny, folder, pattern):
    for path in folder.glob(pattern):
        path.unlink()
    plan = plan_for(folder)
    assert any("has no tokenizer.json" in warning for warning in plan.warnings)
    with pytest.raises(LaunchError, match=r"has no tokenizer\.json"):
        plan.check_runs()
    assert plan_for(tiny(), {"model.draft": str(folder)}).model.problem is None


def test_a_tokenizer_of_plain_bytes_needs_no_vocabulary(folder):
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "ByT5Tokenizer"}))
    assert plan_for(folder).model.problem is None


@pytest.mark.parametrize(
    "key", ["max_context_length", "n_ctx", "context_length", "max_seq_length", "max_seq_len"]
)
def test_each_name_for_the_context_limit(key):
    assert context_limit({key: 2048}) == context_limit({"text_config": {key: "2048"}}) == 2048
    assert context_limit({key: None}) == UNSTATED_CONTEXT
