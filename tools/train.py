"""Trains a model. Resumes by itself if run.dir holds a checkpoint."""

from collections.abc import Sequence

from stillhouse.tools.command import config_parser, plain_errors


def main(argv: Sequence[str] | None = None) -> None:
    arguments = config_parser("train", __doc__).parse_args(argv)
    with plain_errors():
        from stillhouse.core.api import load_config, train
        from stillhouse.core.utils.run_log import recording

        with recording():  # from here, so that the log file has the config's warnings too
            train(load_config(arguments.config, arguments.overrides))


if __name__ == "__main__":
    main()
