"""How frames of KV travel between workers. `kvrelay.engine.kv_sender` says which are sent."""
