"""Lays out the `--help` of the commands that run a model, whose own few flags would be lost among the shared ones."""

import click

from llamakv.cli.options import cache_options, model_options
from llamakv.cli.sampling import sampling_options

_SHARED_SECTIONS = {
    "Sampling options": sampling_options,
    "Model options": model_options,
    "Cache options": cache_options,
}


class SectionedCommand(click.Command):
    """A command whose help lists its own flags first, and then each group of shared flags under a heading."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        title_of_flag = {
            parameter.opts[0]: title
            for title, add_options in _SHARED_SECTIONS.items()
            for parameter in click.command()(add_options(lambda: None)).params
        }
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in ("Options", *_SHARED_SECTIONS)}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                # Click's own text adds ranges such as 0<=x<=2147483647. The error for a wrong number gives them.
                sections[title_of_flag.get(parameter.opts[0], "Options")].append((record[0], parameter.help or ""))
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)
