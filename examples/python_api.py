"""Make a plan, read it and run it, with no server: python python_api.py [MODEL]"""

import sys

import launcher

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
plan = launcher.make_plan({"model.name": model, "memory.budget_gib": 2})

for line in launcher.explain(plan)["ledger"]:
    print(f"{line['name']:22}{line['bytes'] / 2**20:8.1f} MiB")

generator = launcher.Generator(plan)  # raises launcher.DoesNotFit before any weight is read
for text in generator.stream("What is the capital of France?", max_tokens=32):
    print(text, end="", flush=True)
print()
