add_builds(_layers
  context.cpp convolution.cpp decode.cpp gated_update.cpp module.cpp norm.cpp splines.cpp stage.cpp
  upsample_conv.cpp weight_gradient.cpp)
