"""The engine that both roles run: scheduler, model runner, step loop and worker process."""
