"""From audio to a transcript, with a Whisper model."""
