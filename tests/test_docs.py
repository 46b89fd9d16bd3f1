"""Runs the documents' examples, with a tiny model in place of the real one."""

import re
import shlex

import jax
import pytest

import jaxrl4llm
from jaxrl4llm.cli.arguments import parse
from jaxrl4llm.config.build import build_run
from tests.support import ONE_DEVICE, ROOT

DOCUMENTS = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(document, language):
    return re.findall(rf"```{language}\n(.*?)```", document.read_text(), re.DOTALL)


@pytest.mark.parametrize("document", DOCUMENTS, ids=lambda path: path.name)
def test_examples_run_and_links_lead_somewhere(document, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    one_device = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda: one_device)
    for block in blocks(document, "python"):
        code = block.replace(REAL_MODEL, str(model_folder))
        if file := re.match(r"# (\w+\.py)\n", code):
            (tmp_path / file[1]).write_text(code)
        exec(compile(code, str(document), "exec"), {})
    for block in blocks(document, "gin"):
        (tmp_path / "example.gin").write_text(block)
        run, _ = build_run(["grpo", "example.gin"], {})
        jaxrl4llm.Learner(
            jaxrl4llm.load(model_folder, mesh=ONE_DEVICE).model, run.algorithm, run.updates
        )
    for line in "".join(blocks(document, "sh")).replace("\\\n", " ").splitlines():
        if line.startswith("jaxrl4llm "):
            _, arguments = parse(shlex.split(line, comments=True)[1:])
            build_run(["grpo"], {}, arguments.get("bindings", []))
    for link in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", document.read_text()):
        assert (document.parent / link).exists()


def test_the_settings_page_lists_every_setting_with_its_default():
    page, (_, recorded) = (ROOT / "docs/settings.md").read_text(), build_run(["grpo"], {})
    listed = dict(re.findall(r"^\| `([\w.]+)` \| `([^`]*)` \|", page, re.MULTILINE))
    plain = {k: v for k, v in recorded.values.items() if "@" not in v and "adamw." not in k}
    assert {name: listed.get(name) for name in plain} == plain
