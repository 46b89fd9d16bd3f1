"""The commands' arguments. Nothing heavy is imported, so that help and typos are instant."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from jaxrl4llm import __version__
from jaxrl4llm.base.errors import UsageError, require, unknown
from jaxrl4llm.cli import commands
from jaxrl4llm.cli.flag_values import Vary, how_to_read, read_seeds
from jaxrl4llm.config.counterparts import refuse_peers_name
from jaxrl4llm.config.flags import FLAGS

_MODEL_HELP = (
    "a model or PEFT adapter (a folder, ID or ID@REVISION), or a run (RUN, RUN@40, RUN@best)"
)
_READING = ("columns", "template", "encoding")


class _Parser(argparse.ArgumentParser):
    """An argument parser that lists its flags, and raises `UsageError` in place of exiting."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a later flag shares its beginning.
        self.flags: list[str] = []
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)

    def add(self, *names: str, **options: Any) -> None:
        self.flags += self.add_argument(*names, **options).option_strings

    def add_flags(self, *names: str) -> None:
        for name in names:
            self.add("--" + name.replace("_", "-"), help=FLAGS[name].help, **how_to_read(name))

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def command_parsers() -> tuple[_Parser, dict[str, _Parser]]:
    """Returns the program's parser, and each command's by name."""
    top = _Parser(prog="jaxrl4llm", description="Reinforcement learning for language models.")
    top.add("--version", action="version", version=__version__)
    listing = top.add_subparsers(metavar="COMMAND", required=True)
    parsers = {}
    for name, (command, declare) in _COMMANDS.items():
        parsers[name] = listing.add_parser(name, help=command.__doc__, description=command.__doc__)
        declare(parsers[name])
    return top, parsers


def parse(argv: Sequence[str]) -> tuple[Callable[..., None], dict[str, Any]]:
    """Returns the command's function, and the arguments that were given."""
    top, parsers = command_parsers()
    if not argv or argv[0].startswith("-"):
        top.parse_args(argv or ["--help"])
    if argv[0] not in parsers:
        raise unknown("command", argv[0], parsers)
    parser = parsers[argv[0]]
    for word in argv[1:]:  # Python 3.11's argparse would make an empty list of that value.
        require(
            not re.fullmatch(r"-[\w-]+=--", word), f"cannot read {word}; give it another value."
        )
    arguments, extra = parser.parse_known_intermixed_args(argv[1:])
    if extra:
        if argv[0] in ("train", "sweep", "check"):
            refuse_peers_name(extra[0].partition("=")[0])
        require(
            not os.path.isfile(extra[0]),
            f"cannot place the file {extra[0]}; put a pattern of files in quotation marks.",
        )
        raise unknown("argument", extra[0].partition("=")[0], parser.flags)
    return _COMMANDS[argv[0]][0], vars(arguments)


def _train(parser: _Parser) -> None:
    help = "names or .gin files, layered in order; or a run folder, to go on with that run"
    parser.add("recipes", nargs="+", metavar="RECIPE", help=help)
    _settings(parser, *FLAGS)


def _sweep(parser: _Parser) -> None:
    parser.add("recipes", nargs="*", metavar="RECIPE", help="those that all the runs have")
    help = (
        "a flag, a gin setting or `recipe`, with its values, as in lr=1e-6,3e-6; may be repeated, "
        "for every combination"
    )
    parser.add("--vary", action=Vary, metavar="NAME=VALUE,...", help=help)
    help = "their number (default 3), or a list such as 100,101 or 100-104"
    parser.add("--seeds", type=read_seeds, help=help)
    help = "also compare eval/NAME, or the mean of train/NAME or last/NAME; may be repeated"
    parser.add("--metric", action="append", dest="metrics", metavar="NAME", help=help)
    parser.add("--json", action="store_true", dest="as_json", help="print one JSON object")
    parser.add("--out", help="the folder for the runs (default runs/sweep-RECIPE)")
    _settings(parser, *(name for name in FLAGS if name not in ("seed", "out")))


def _settings(parser: _Parser, *flags: str) -> None:
    parser.add_flags(*flags)
    help = "any other setting, as in 'ppo_clip.clip_high=0.28'; may be repeated"
    parser.add("-b", "--bind", action="append", dest="bindings", metavar="BINDING", help=help)


def _model_and_sampling(parser: _Parser) -> None:
    parser.add("model", metavar="MODEL", help=_MODEL_HELP)
    parser.add(
        "--max-new-tokens",
        type=int,
        help="the most tokens in a reply (default 256, or in eval a run's own)",
    )
    parser.add("--temperature", type=float, help="0 is greedy (default 1, or in eval a run's own)")
    parser.add("--top-k", type=int, help="keep the k likeliest tokens")
    parser.add("--top-p", type=float, help="keep the likeliest tokens that hold this share")
    parser.add("--seed", type=int, help="drives sampling (default 0)")
    parser.add_flags("dtype", "mesh", "system", "chat_args", "plain", "image_size")


def _check(parser: _Parser) -> None:
    _train(parser)
    help = "compile for these TPUs or GPUs, such as v5e-8 or h100-1, without them or the weights"
    parser.add("--topology", metavar="SLICE", help=help)
    help = "print one JSON object: whether it fits, its peak memory, and an estimate of a step"
    parser.add("--json", action="store_true", dest="as_json", help=help)
    help = "with --topology, the longest prompt; by default it is measured, or else 512"
    parser.add("--prompt-tokens", type=int, metavar="N", help=help)


def _doctor(parser: _Parser) -> None:
    help = "also time decoding and an update, as shares of the device's measured limits"
    parser.add("--bench", action="store_true", help=help)
    parser.add("--json", action="store_true", dest="as_json", help="print one JSON object")


def _generation(parser: _Parser) -> None:
    _model_and_sampling(parser)
    parser.add(
        "--stop", action="append", dest="stop_strings", metavar="STOP", help=FLAGS["stop"].help
    )
    parser.add("--json", action="store_true", dest="as_json", help="print one JSON object")


def _steer(parser: _Parser) -> None:
    help = "for a palette run: sample a prefix that resembles this data, or any with 'prior'"
    parser.add("--steer", metavar="DATA", help=help)


def _transfer(parser: _Parser) -> None:
    help = "add to MODEL's logits what training changed in this small model's (RAST)"
    parser.add("--transfer", metavar="SMALL", help=help)
    help = "the small model before training; by default what its run began with"
    parser.add("--transfer-base", metavar="BASE", help=help)
    parser.add("--transfer-scale", type=float, metavar="C", help="scales that change (default 1)")


def _generate(parser: _Parser) -> None:
    parser.add("--prompt", required=True, help="the user's message")
    help = "goes before the prompt, or where that says <image>; may be repeated"
    parser.add("--image", action="append", metavar="FILE", help=help)
    _steer(parser)
    _transfer(parser)
    _generation(parser)


def _attention(parser: _Parser) -> None:
    parser.add("--prompt", required=True, help="the user's message")
    parser.add("--reply", help="the text to colour; by default one is sampled")
    strategies = ("local", "global", "coupled")
    parser.add("--strategy", choices=strategies, help="how credit is given (default coupled)")
    parser.add("--nearest", type=int, help="FAI counts tokens from this far ahead (default 10)")
    parser.add("--out", metavar="FILE", help="also write the picture as a new HTML page")
    _generation(parser)


def _service(parser: _Parser, subject: str) -> None:
    help = f"if {subject} is the URL of an OpenAI-compatible service, the model's name there"
    parser.add("--served-model", metavar="NAME", help=help)
    help = "the environment variable that holds that service's key; OpenAI's needs no naming"
    parser.add("--key-variable", metavar="NAME", help=help)


def _eval(parser: _Parser) -> None:
    parser.add_flags("data", "env", "tools", "agent", "max_turns", "max_context", "history")
    _service(parser, "MODEL")
    parser.add_flags("reward", "success", "judge", "samples", *_READING)
    parser.add("--by", action="append", metavar="COLUMN", help="slice the results; may be repeated")
    parser.add("--examples", type=int, help="use only this many rows, from the first on")
    help = "compare with BASE; by default MODEL without --transfer, or what its run began with"
    parser.add("--against", nargs="?", const=True, metavar="BASE", help=help)
    _steer(parser)
    _transfer(parser)
    _generation(parser)


def _tls(parser: _Parser) -> None:
    parser.add("--tls-cert", metavar="FILE", help="speak TLS with this certificate, in PEM")
    parser.add("--tls-key", metavar="FILE", help="its private key, if that is in another file")
    help = "speak plain HTTP on any --host, as behind a proxy that adds TLS"
    parser.add("--no-tls", action="store_true", help=help)


def _serve(parser: _Parser) -> None:
    help = "speak JetStream's gRPC protocol instead; needs the extra of that name"
    parser.add("--jetstream", action="store_true", help=help)
    help = "127.0.0.1 by default; any other needs a key in $JAXRL4LLM_API_KEY, and --tls-cert"
    parser.add("--host", help=help)
    _tls(parser)
    parser.add("--port", type=int, help="0 picks a free one (default 8000, or JetStream's 9000)")
    parser.add("--slots", type=int, help="replies decoded at once (default 8)")
    help = "longer prompts are refused (default 4096, or 1024 with JetStream, if there is room)"
    parser.add("--max-prompt-tokens", type=int, help=help)
    _model_and_sampling(parser)


def _pool(parser: _Parser) -> None:
    parser.add("model", metavar="MODEL", help="the run's model; only its description is read")
    help = "127.0.0.1 by default; any other speaks TLS, and needs no certificate"
    parser.add("--host", help=help)
    _tls(parser)
    parser.add("--port", type=int, help="0 picks a free one (default 8100)")
    parser.add(
        "--slots", type=int, help="replies decoded at once; by default what the run has use for"
    )
    parser.add_flags("dtype", "mesh")


def _simulate(parser: _Parser) -> None:
    help = "recipes to compare with the synchronous schedule; by default those that are shipped"
    parser.add("recipes", nargs="*", metavar="SCHEDULE", help=help)
    parser.add("--chips", type=int, nargs="+", help="sizes of the cluster (default 16)")
    parser.add("--lengths", metavar="RUN", help="take the episodes' lengths from a run's samples")
    parser.add_flags("prompts", "samples", "steps", "seed")
    help = "a setting of Workload, Cluster or Schedule, as in Workload.sigma=0.5; may be repeated"
    parser.add("-b", "--bind", action="append", dest="bindings", metavar="BINDING", help=help)
    parser.add("--json", action="store_true", dest="as_json", help="print an object a line")


def _data(parser: _Parser) -> None:
    parser.add("data", metavar="D", help="files, hf:OWNER/NAME, tfds:NAME[:SPLIT] or task:NAME")
    parser.add_flags(*_READING)


def _dlcot(parser: _Parser) -> None:
    parser.add("data", metavar="D", help="rows whose replies have <think> blocks")
    help = "how many repeated approaches to remove from each trace (default all)"
    parser.add("--strength", choices=("one", "two", "all"), help=help)
    parser.add("--annotator", help="rules (the default), a model, or an OpenAI-compatible URL")
    parser.add("--model", help="counts its tokens; otherwise the annotator's are counted, or words")
    _service(parser, "the annotator")
    parser.add_flags("encoding")
    parser.add("--out", metavar="FILE", help="a new file for the rows, which are otherwise printed")
    parser.add("--json", action="store_true", dest="as_json", help="report as one JSON object")


def _score(parser: _Parser) -> None:
    parser.add("data", metavar="FILE", help="rows with a completion column")
    parser.add_flags("reward", "judge", *_READING, "dtype", "mesh")
    parser.add(
        "--timeout", type=float, help="seconds that a function of yours may take (default 300)"
    )
    help = "print an object a line, with each term, the answer that was found and any error"
    parser.add("--json", action="store_true", dest="as_json", help=help)


def _export(parser: _Parser) -> None:
    parser.add("model", metavar="RUN", help=_MODEL_HELP)
    parser.add("folder", nargs="?", metavar="DIR", help="a new or empty folder; --push needs none")
    help = "float32 by default; give bfloat16 or float16 if another library will load it so"
    parser.add("--dtype", help=help)
    parser.add("--adapter", action="store_true", help="of a LoRA run, only a PEFT adapter")
    parser.add("--push", metavar="REPO", help="upload it to this private repository on the hub")
    parser.add("--public", action="store_true", help="with --push, the repository may be public")


def _report(parser: _Parser) -> None:
    parser.add("runs", nargs="+", metavar="RUN", help="run folders")
    help = "by default report.html: in the run's folder, or for several runs in this one"
    parser.add("--out", metavar="FILE", help=help)


_COMMANDS: dict[str, tuple[Callable[..., None], Callable[[_Parser], None]]] = {
    "train": (commands.train, _train),
    "sweep": (commands.sweep, _sweep),
    "check": (commands.check, _check),
    "doctor": (commands.doctor, _doctor),
    "data": (commands.data, _data),
    "dlcot": (commands.dlcot, _dlcot),
    "score": (commands.score, _score),
    "eval": (commands.evaluate, _eval),
    "generate": (commands.generate, _generate),
    "attention": (commands.attention, _attention),
    "serve": (commands.serve, _serve),
    "pool": (commands.pool, _pool),
    "simulate": (commands.simulate, _simulate),
    "export": (commands.export, _export),
    "report": (commands.report, _report),
    "recipes": (commands.recipes, lambda parser: None),
}
