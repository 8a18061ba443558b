"""The scales of observations, actions and values, and descent in those coordinates."""
