"""The driver's side of Ray: reaching a cluster, sizing the actors, and talking to them."""
