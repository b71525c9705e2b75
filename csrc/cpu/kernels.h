// The CPU kernels. It has no include guard: module.cpp includes it once for each instruction set.
//
// Shapes have been checked and none is empty; indices have not. Inputs have any strides and any of the three
// floating-point dtypes. Outputs come last, have contiguous rows, and may be absent if they are gradients.
#include <vector>

#include "array.h"

namespace tilefuse::TILEFUSE_ISA {

// Keeps every thread's multiply-add units busy for `steps` steps. Returns the operations done.
double multiply_add_loop(Index steps);

// out (M, N) = or += a (M, K) · b (K, N).
void matmul(Array a, Array b, bool accumulate, Array out);

// first, second (B, D): the two rows of each pair. With `across`, a row's candidates are the other side's
// rows alone, which is CLIP's loss. losses, grad (2, B); statistics (3, 2B); all float32.
// Forward returns the sum of the losses. Backward takes grad times grad_scale as their gradient, and returns
// the temperature's.
double nt_xent_forward(Array first, Array second, float temperature, bool across, bool normalize,
                       Array losses, Array statistics);
double nt_xent_backward(Array grad, double grad_scale, Array first, Array second, float temperature,
                        bool across, bool normalize, Array statistics, Array grad_first, Array grad_second);

// query, key (B, D); negatives (K, D). losses, grad (B); statistics (3, B); mean_negative (B, D); all
// float32. Backward returns the temperature's gradient, if it has mean_negative.
void info_nce_forward(Array query, Array key, Array negatives, float temperature, Index skip_start,
                      Index skip_span, bool normalize, Array losses, Array statistics, Array mean_negative);
double info_nce_backward(Array grad, Array query, Array key, Array negatives, float temperature,
                         Index skip_start, Index skip_span, bool normalize, Array statistics,
                         Array mean_negative, Array grad_query, Array grad_key, Array grad_negatives);

// reference (B, R, D); target (B, T, D); values (B, R, C). The outputs are float32, but for the features'
// gradients.
void affinity_readout_forward(Array reference, Array target, Array values, float temperature, Array readout,
                              Array statistics);
void affinity_readout_backward(Array grad, Array reference, Array target, Array values, float temperature,
                               Array readout, Array statistics, Array grad_reference, Array grad_target,
                               Array grad_values);

// reference (F, H, W, D); target (H, W, D); labels (F, H, W, C); out (H, W, C).
void propagate_labels(Array reference, Array target, Array labels, float temperature, Index top_k,
                      Index radius, Array out);

// queries (Q, D); bank (N, D); cosines (Q, k), float32 or absent; indices (Q, k). Rows are divided by their
// norm, or by least_norm if that is more. Unless own_start < 0, query i passes over row own_start + i.
void knn(Array queries, Array bank, Index own_start, float least_norm, Array cosines, Array indices);

// x (N, D); nearest (B), the neighbours of the rows from `start` on. Forward returns the sum of those rows'
// losses, and backward gives the gradient of `scale` times that.
double koleo_forward(Array x, Index start, float eps, Array nearest);
void koleo_backward(double scale, Array x, Array nearest, Index start, float eps, Array grad_x);

// student (V, B, K); teacher (G, B, K); center (K). sums, grad (B); statistics (2, V + G, B); all float32.
// Forward returns the sums' total, and they may be absent. Backward takes grad times grad_scale as their
// gradient.
double dino_loss_forward(Array student, Array teacher, Array center, float student_temperature,
                         float teacher_temperature, bool skip_same, Array sums, Array statistics);
void dino_loss_backward(Array grad, double grad_scale, Array student, Array teacher, Array center,
                        float student_temperature, float teacher_temperature, Array statistics,
                        bool skip_same, Array grad_student);

// The same from student (V, B, D) and its weight (K, D), and teacher (G, B, E) and its weight (K, E).
// teacher_mean (K) is float32.
double dino_head_loss_forward(Array student, Array student_weight, Array teacher, Array teacher_weight,
                              Array center, float student_temperature, float teacher_temperature,
                              bool skip_same, Array sums, Array teacher_mean, Array statistics);
void dino_head_loss_backward(Array grad, double grad_scale, Array student, Array student_weight,
                             Array teacher, Array teacher_weight, Array center, float student_temperature,
                             float teacher_temperature, Array statistics, bool skip_same, Array grad_student,
                             Array grad_weight);

// logits (B, K). offsets (2, K), absent in the first round; logs (K); assignments (B, K); all float32.
void sinkhorn(Array logits, float temperature, Index iterations, Array assignments);
void sinkhorn_column_logs(Array logits, Array offsets, float temperature, Array logs);
void sinkhorn_assign(Array logits, Array offsets, float temperature, Array assignments);

// Each average, a contiguous row, moves this share of the way to its parameter.
void ema_update(const std::vector<Array>& averages, const std::vector<Array>& parameters, float weight);

// tokens (B, L, D); keep (B, K); visible (B, K, D); position (L, D) or absent; mask_token (D).
void gather_tokens_forward(Array tokens, Array keep, Array position, Array visible);
void gather_tokens_backward(Array grad, Array keep, Index length, Array grad_tokens, Array grad_position);
void scatter_tokens_forward(Array visible, Array keep, Array mask_token, Array position, Array tokens);
void scatter_tokens_backward(Array grad, Array keep, Array grad_visible, Array grad_mask_token,
                             Array grad_position);

// images (B, C, H, W); weight (D, C·P·P). patches (B·K, C·P·P) and tokens (B·K, D) are float32.
void gather_patches(Array images, Array keep, Index patch_size, Array patches);
void embed_visible_forward(Array images, Array weight, Array bias, Array position, Array keep,
                           Index patch_size, Array tokens);

// prediction (B, L, P·P·C); mask (B, L). Forward returns the loss, and also writes its gradient if that
// is present. masked_mse_scale multiplies that gradient, contiguous float32, by `grad` in place. Backward
// computes the gradients of `grad` times the loss from the inputs, with the same bits.
double masked_mse_forward(Array prediction, Array images, Array mask, Index patch_size, bool norm_pix,
                          Index hidden_count, Array grad_prediction);
void masked_mse_scale(float grad, Array mask, Array grad_prediction);
void masked_mse_backward(float grad, Array prediction, Array images, Array mask, Index patch_size,
                         bool norm_pix, Index hidden_count, Array grad_prediction, Array grad_images);

// pixels (B, 3, H, W): floats or bytes. Then the fields of Draws, which may hold any
// values; mean, deviation (3); and views (N, S, S, 3), contiguous float32.
void render_views(Array pixels, Array boxes, Array flip, Array factors, Array order, Array grey, Array sigma,
                  Array solarize, bool bicubic, const std::vector<float>& mean,
                  const std::vector<float>& deviation, Array views);

// z (N, H); coefficients (H, 4).
void poly_forward(Array z, Array coefficients, Array out);
void poly_backward(Array grad, Array z, Array coefficients, Array grad_z, Array grad_coefficients);

// parameters and grad_parameters: all weights, then all biases, then all coefficients.
void dual_stream_forward(Array x, const std::vector<Array>& parameters, Array hidden, Array norms);
void dual_stream_backward(Array grad_hidden, Array grad_norms, Array x, const std::vector<Array>& parameters,
                          Array grad_x, const std::vector<Array>& grad_parameters);

}  // namespace tilefuse::TILEFUSE_ISA
