// The arithmetic of a step.
#pragma once

#include "cpu/engine/model.h"

namespace unweight {

// Runs the layers and the final norm on one step. It trusts its arguments: Model checks them.
void forward(const std::vector<Layer>& layers, const RmsNorm& final_norm, const Step& step,
             const Kernels& kernels);

}  // namespace unweight
