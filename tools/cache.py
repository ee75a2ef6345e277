"""Writes the teacher's top-k for the data to teacher.cache. Adds only what is missing."""

from collections.abc import Sequence

from stillhouse.tools.command import parse_config_arguments, plain_errors


def main(argv: Sequence[str] | None = None) -> None:
    source, overrides = parse_config_arguments("cache", __doc__, argv)
    with plain_errors():
        from stillhouse.core.config.loading import load_config
        from stillhouse.core.training.caching import fill_cache

        fill_cache(load_config(source, overrides))


if __name__ == "__main__":
    main()
