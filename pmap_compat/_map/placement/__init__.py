"""The second stage of a call: which row runs on which device."""
