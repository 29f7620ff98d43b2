"""What a secure sum computes. A round carries one query, from which both sides derive the encoding."""
