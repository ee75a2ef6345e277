"""Trains a model. Resumes by itself if run.dir holds a checkpoint."""

from collections.abc import Sequence

from stillhouse.tools.command import parse_config_arguments, plain_errors


def main(argv: Sequence[str] | None = None) -> None:
    source, overrides = parse_config_arguments("train", __doc__, argv)
    with plain_errors():
        from stillhouse.core.api import load_config, train

        train(load_config(source, overrides))


if __name__ == "__main__":
    main()
