"""Published configurations. Keys that are left out have the defaults of the diffusers class."""

WAN_1B3 = {"ffn_dim": 8960, "num_attention_heads": 12, "num_layers": 30}
WAN_5B = {"ffn_dim": 14336, "num_attention_heads": 24, "num_layers": 30, "in_channels": 48, "out_channels": 48}
WAN_14B = {"ffn_dim": 13824, "num_attention_heads": 40, "num_layers": 40}
WAN21_I2V_14B = WAN_14B | {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120}
WAN22_I2V_14B = WAN_14B | {"in_channels": 36}

WAN21_VAE = {"base_dim": 96, "z_dim": 16}
WAN22_VAE = {
    "base_dim": 160,
    "decoder_base_dim": 256,
    "z_dim": 48,
    "is_residual": True,
    "in_channels": 12,
    "out_channels": 12,
    "scale_factor_spatial": 16,
    "patch_size": 2,
    # The published statistics describe the published weights, and mean nothing to synthetic ones.
    "latents_mean": [0.0] * 48,
    "latents_std": [1.0] * 48,
}

# CLIP ViT-H/14's width and token count with one layer of its 32: it only has to feed the denoiser.
SHALLOW_CLIP = {
    "hidden_size": 1280,
    "intermediate_size": 5120,
    "num_attention_heads": 16,
    "num_hidden_layers": 1,
    "patch_size": 14,
}
