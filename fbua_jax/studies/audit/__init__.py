"""`fbua audit`: how easily one model is fooled, by how much access the attacker has."""
