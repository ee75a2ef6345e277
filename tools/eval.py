"""Evaluates model.path on data.val and data.test. The last line printed is the result, as JSON."""

import json
from collections.abc import Sequence

from stillhouse.tools.command import parse_config_arguments, plain_errors


def main(argv: Sequence[str] | None = None) -> None:
    source, overrides = parse_config_arguments("eval", __doc__, argv)
    with plain_errors():
        from stillhouse.core.api import evaluate, load_config
        from stillhouse.core.logs import log

        log.info("%s", json.dumps(evaluate(load_config(source, overrides))))


if __name__ == "__main__":
    main()
