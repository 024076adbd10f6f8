"""Convolution by Winograd's algorithm: transform tiles of pixels, multiply plane by plane, transform back."""
