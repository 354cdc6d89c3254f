import sys

from shardgen_layers import HiddenLayerError, claim_layers


def main() -> None:
    try:
        claim_layers()
    except HiddenLayerError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    from jobs.commands.cli import app

    app(prog_name="shardgen")


if __name__ == "__main__":
    main()
