task: label
input: {path: examples/sweep/reviews.csv, id_column: id}
label: {choices: [Positive, Negative], reference_column: sentiment}
output: {path: out/sentiment}
sweep:
  model.name: [HuggingFaceTB/SmolLM2-135M-Instruct, HuggingFaceTB/SmolLM2-360M-Instruct]
  prompt.template:
    before: "Is this review positive or negative?\n\n{{ text }}"
    after: "Review: {{ text }}\n\nIs the review positive or negative? Answer in one word."
