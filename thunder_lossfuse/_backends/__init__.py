"""The steps of a loss that touch N×V data. Everything per row belongs to the rules."""
