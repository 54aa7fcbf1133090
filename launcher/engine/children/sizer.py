"""A child that reads a question about a model, and prints the model's shapes."""

import json
import sys
from dataclasses import asdict

from launcher.engine.children.spawn import shun_pytorch
from launcher.errors import LaunchError

if __name__ == "__main__":
    shun_pytorch()
    from launcher.engine.sizing.measure import size_model

    try:
        shapes = size_model(**json.load(sys.stdin))
    except LaunchError as error:
        print(json.dumps({"error": str(error)}))
    else:
        print(json.dumps({"shapes": [asdict(shape) for shape in shapes]}))
