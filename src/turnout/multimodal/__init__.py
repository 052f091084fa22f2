"""Decodes images, video and audio, and lays them out as tokens with 3-D positions.

`processor.MediaPlan` is the entry point. It makes an `ImageInput`, a `VideoInput` or an
`AudioInput` for each placeholder of a prompt. Those read only headers, so that a prompt that is
past a limit is refused before anything is decoded. Each then decodes into a `segments.Segment`.
"""
