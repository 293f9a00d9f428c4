"""Starting and stopping Ray, Redis, the workers and the gateways."""
