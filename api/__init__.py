"""The one declaration of plait's operations, and what writes its interfaces from that."""
