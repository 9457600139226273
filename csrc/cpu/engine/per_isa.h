// The engine's kernels. It is included once for each instruction set, inside its namespace.

namespace engine {

#include "cpu/engine/elementwise.h"

#include "cpu/engine/attention.h"
#include "cpu/engine/delta_net.h"
#include "cpu/engine/dense.h"

namespace widened {
constexpr size_t kLaneColumns = 1;

#include "cpu/engine/block_product.h"
}  // namespace widened

}  // namespace engine

constexpr EngineKernels kEngineKernels{engine::rms_norm,
                                       engine::gated_activation,
                                       engine::sigmoid_gate,
                                       engine::dense::multiply,
                                       engine::attention::attend<engine::widened::multiply_block>,
                                       engine::delta_net::run};
