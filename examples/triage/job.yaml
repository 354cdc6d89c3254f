# Three questions about each ticket. Put another export into tickets/ and run it again: only its rows are computed.
model: {name: HuggingFaceTB/SmolLM2-1.7B-Instruct}
input: {path: examples/triage/tickets, id_column: id}
prompt:
  system: You work at the help desk of an online shop.
  template: "A customer writes:\n{{ text }}"
  few_shot: {path: examples/triage/worked.csv} # so small a model needs worked examples
questions:
  team:
    ask: "Which team should answer? Reply with one word: {{ choices | join(', ') }}."
    choices: [billing, bug, account, shipping]
    reference_column: known_team
  gist:
    ask: Say in one short sentence what the customer wants.
    max_new_tokens: 40
    stop: "\n"
    few_shot_answer: gist
  facts:
    ask: Give the order number, or null, and whether the customer asks for a refund, as JSON.
    json_schema: examples/triage/facts.json
    max_new_tokens: 200
    few_shot_answer: facts
    reference_column: {wants_refund: known_refund}
output: {path: out/triage}
