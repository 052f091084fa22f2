"""The sizes of the vision and audio towers, and how media are prepared for them."""

from dataclasses import dataclass

from turnout.config.family import BlockSpec, VideoSpec, VisionSpec


@dataclass(frozen=True)
class BlockConfig:
    """The transformer blocks of one tower."""

    spec: BlockSpec
    hidden_size: int
    intermediate_size: int
    num_heads: int
    activation: str | None  # None for a gated MLP, which always uses SiLU


@dataclass(frozen=True)
class Normalization:
    """Turns a byte of each channel into `(byte * rescale - mean) / std`."""

    rescale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class VideoConfig:
    """How a video is sampled, scaled and given positions."""

    spec: VideoSpec
    token_id: int  # the placeholder
    positions_per_second: float  # on MRoPE's time axis; 0 for a family with timestamps
    resample: int  # one of Pillow's filters
    normalization: Normalization
    min_pixels: int  # of a frame
    max_pixels: int
    total_pixels: tuple[int, int] | None  # the minimum and the maximum of all frames together
    fps: float  # the rate at which frames are sampled
    min_frames: int
    max_frames: int
    samples_arrays: bool  # By default, frames that come already decoded are sampled too.


@dataclass(frozen=True)
class VisionConfig:
    """The vision tower, and how an image is prepared for it."""

    spec: VisionSpec
    depth: int  # the number of blocks
    block: BlockConfig
    rope_theta: float
    position_grid: int  # the side of the learned position table, in patches; 0 for none
    window_size: int  # the side of an attention window, in tokens; 0 for none
    full_attention_blocks: tuple[int, ...]  # These see the whole image even if there are windows.
    # The blocks whose output is also added to the decoder's residual, after its first layers.
    deepstack_blocks: tuple[int, ...]
    patch_size: int  # in pixels
    temporal_patch_size: int  # the frames in one step of a video
    merge_size: int  # A square with this many patches on each side becomes one token.
    image_token_id: int  # the placeholder
    marks: tuple[int, int]  # the ids of the tokens before and after an image or a video
    resample: int  # one of Pillow's filters
    normalization: Normalization
    min_pixels: int  # An image is scaled until its area is within these two bounds.
    max_pixels: int
    video: VideoConfig | None

    @property
    def token_side(self) -> int:
        """The side in pixels of the square that one token covers."""
        return self.patch_size * self.merge_size


@dataclass(frozen=True)
class AudioConfig:
    """The audio tower, and how a waveform becomes its mel spectrogram."""

    prefix: str  # of the tower's tensor names
    depth: int  # the number of blocks
    block: BlockConfig
    window: int  # the mel frames that the tower takes together. No window sees another.
    token_id: int  # the placeholder
    marks: tuple[int, int]  # the ids of the tokens before and after a clip
    chunk_seconds: float  # A video and its sound track are interleaved in chunks of this length.
    rate: int  # samples a second
    mel_bins: int
    fft_size: int
    hop: int  # the samples from one mel frame to the next
    max_seconds: int


def audio_tokens(num_frames: int) -> int:
    """Returns the number of tokens that the audio tower makes of a window's mel frames.

    A strided convolution halves the frames, rounding up. Pooling halves them again, rounding down.
    """
    return (num_frames + 1) // 4
