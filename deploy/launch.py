"""The Flex Template's entry point: `fedbeam round`, with its arguments as named parameters.

The launcher adds `--template_location`, so this writes the job and Dataflow then starts it.
"""

import argparse
import sys

from fedbeam import cli


def round_arguments(argv: list[str]) -> list[str]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--run", required=True)
    # Without an image, the workers would install every library each time they start.
    parser.add_argument("--sdk_container_image", required=True)
    known, others = parser.parse_known_args(argv)
    image = f"--sdk_container_image={known.sdk_container_image}"
    return ["round", known.run, "--no-wait", image, *others]


if __name__ == "__main__":
    sys.argv[1:] = round_arguments(sys.argv[1:])
    cli.main()
