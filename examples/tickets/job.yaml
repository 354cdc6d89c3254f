# Sorts support tickets into queues. Add rows to the file and run it again: only those are computed.
task: label
model: {name: HuggingFaceTB/SmolLM2-1.7B-Instruct}
input: {path: examples/tickets/tickets.csv, id_column: id}
prompt:
  system: "You sort support tickets. Reply with one word: {{ choices | join(', ') }}."
  template: "Ticket: {{ text }}"
  few_shot: {path: examples/tickets/worked.csv}
label:
  choices: [billing, bug, account, shipping]
  reference_column: queue
output: {path: out/tickets}
