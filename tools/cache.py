"""Writes the teacher's top-k for the data to teacher.cache. Adds only what is missing."""

from collections.abc import Sequence

from stillhouse.tools.command import config_parser, plain_errors


def main(argv: Sequence[str] | None = None) -> None:
    arguments = config_parser("cache", __doc__).parse_args(argv)
    with plain_errors():
        from stillhouse.core.commands.cache import fill_cache
        from stillhouse.core.config.loading import load_config

        fill_cache(load_config(arguments.config, arguments.overrides))


if __name__ == "__main__":
    main()
