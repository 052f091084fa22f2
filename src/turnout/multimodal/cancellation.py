from turnout.multimodal.io import cancel_event

abandoned = cancel_event
