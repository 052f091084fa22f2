"""A recording as the windows of its spectrogram."""

from turnout.config.audio import AudioConfig, audio_tokens
from turnout.errors import InputError
from turnout.multimodal import segments
from turnout.multimodal.audio_source import AudioSource
from turnout.multimodal.items import MediaItem
from turnout.multimodal.mel import log_mel
from turnout.multimodal.segments import Segment


class AudioInput:
    """Planned from the header. Only `expand` decodes."""

    def __init__(self, given: object, name: str, config: AudioConfig, track: bool = False) -> None:
        self.given, self.settings = given, ("audio", track)
        self._name, self._config = name, config
        self._source = AudioSource(given, name, config.rate, config.max_seconds, track)
        self.tokens = audio_tokens(-(-self._source.length() // config.hop))

    def expand(self) -> Segment:
        config, samples = self._config, self._source.decode()
        sizes = dict(rate=config.rate, bins=config.mel_bins, window=config.fft_size, hop=config.hop)
        mel = log_mel(samples, **sizes, most_samples=config.max_seconds * config.rate)
        windows = (
            mel[start : start + config.window] for start in range(0, len(mel), config.window)
        )
        pieces = [
            MediaItem.of("audio", each, tokens)
            for each in windows
            if (tokens := audio_tokens(len(each)))
        ]
        if not pieces:
            raise InputError(
                f"cannot use {self._name}: at {len(samples) / config.rate:.3f} s it is too short to hear"
            )
        return segments.sound(pieces, config.token_id)
