"""What passes between the driver and an actor."""
