"""What the controller, the gateway and the workers share."""
