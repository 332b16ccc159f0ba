"""How gateways learn which workers exist."""
