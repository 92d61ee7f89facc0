"""Stage 1: extraction of clips, detections, optical flow and embeddings from videos."""
