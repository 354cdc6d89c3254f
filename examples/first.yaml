model: {name: HuggingFaceTB/SmolLM2-1.7B-Instruct}
input: {path: examples/tickets/tickets.csv, id_column: id}
prompt: {template: "A customer writes: {{ text }}"}
questions:
  team:
    ask: "Which team should answer? Reply with one word: {{ choices | join(', ') }}."
    choices: [Billing, Bugs, Accounts, Shipping]
  gist: {ask: "Give this ticket a title of three words.", max_new_tokens: 16}
output: {path: out/first, columns: [id, text, team, team_confidence, gist]}
