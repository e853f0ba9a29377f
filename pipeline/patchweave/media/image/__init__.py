"""Still pictures and animations, through Pillow and quicker decoders for JPEG and PNG."""
