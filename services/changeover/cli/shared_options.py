"""The options that are accepted before or after a command's name.

`changeover --help` needs these, so this module imports nothing slow.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click


def _shared(*names: str, **settings: Any) -> click.Option:
    def remember(context: click.Context, option: click.Parameter, value: object) -> None:
        if value:
            context.meta[str(option.name)] = value

    return click.Option(names, expose_value=False, callback=remember, **settings)


def _file(name: str, text: str) -> click.Option:
    return _shared(name, type=click.Path(dir_okay=False, path_type=Path), help=text)


VERBOSE = _shared("-v", "--verbose", is_flag=True, help="Say more.")
CONFIG = _file("--config", "The deployment's config file.")
CONNECTION = (
    _shared(
        "--address",
        metavar="HOST:PORT",
        help="Its first port. Commas separate replicas.",
    ),
    _file("--token-file", "A file that holds your token."),
    _file("--tls-ca-file", "Use TLS, and trust this authority."),
    _file("--tls-certificate-file", "Yours, where TLS is mutual."),
    _file("--tls-key-file", "Its key."),
    CONFIG,
)


class HasSharedOptions(click.Command):
    """A command that takes some of these. Its help keeps those for connecting out of the way."""

    shared_options: Sequence[click.Option] = ()

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.params += self.shared_options

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        connects = CONNECTION[0] in self.params
        if isinstance(self, click.Group):
            self.format_commands(ctx, formatter)
        options = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        own = [each for each in options if not (connects and each in CONNECTION)]
        _write_options("Options", own, ctx, formatter)
        if connects and ctx.parent is None:
            _write_options("To reach a deployment elsewhere", CONNECTION, ctx, formatter)
        elif connects:
            formatter.write_paragraph()
            formatter.write_text("`changeover --help` lists the options that reach a deployment.")


def _write_options(
    title: str,
    options: Sequence[click.Option],
    context: click.Context,
    formatter: click.HelpFormatter,
) -> None:
    with formatter.section(title):
        formatter.write_dl([row for each in options if (row := each.get_help_record(context))])
