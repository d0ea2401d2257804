"""Catches calls of torch's losses while Thunder traces, and turns them into lossfuse operators."""
