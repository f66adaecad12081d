"""The fused trainer: one program takes one member through many steps."""
