#include "cpu/canvas.h"

namespace tilefuse::TILEFUSE_ISA {
namespace {

enum Kind { kBrightness, kContrast, kSaturation, kHue };

template <typename Change>
void change_pixels(const Canvas canvas, Change change) {
  for (Index strip = 0; strip < canvas.strips; ++strip) {
    Rgb* pixels = canvas.strip(strip);
    for (Index x = 0; x < canvas.size; ++x) pixels[x] = change(pixels[x]);
  }
}

// Brightness, saturation and hue leave the rows past the last one black, so those add nothing.
float mean_grey(const Canvas& canvas) {
  double sum = 0;
  for (Index strip = 0; strip < canvas.strips; ++strip) {
    Vec sums = {};
    for (Index x = 0; x < canvas.size; ++x) sums += canvas.strip(strip)[x].grey();
    sum += sum_lanes(sums);
  }
  return sum / (canvas.size * canvas.size);
}

Rgb blended(const Rgb& pixel, Vec other, float factor) {
  const Vec base = other * (1 - factor);
  return pixel.each([&](Vec v) { return clamped(v * factor + base); });
}

// The hue is in sixths of a turn, with red at 0, green at 2 and blue at 4.
Rgb hue_turned(const Rgb& pixel, float sixths) {
  const Vec red = pixel.red, green = pixel.green, blue = pixel.blue;
  const Vec most = max(red, max(green, blue)), chroma = most + max(-red, max(-green, -blue));
  const Vec not_red = green == most ? blue - red + 2 * chroma : red - green + 4 * chroma;
  const Vec hue = (red == most ? green - blue : not_red) / (chroma > 0 ? chroma : splat(1)) + sixths;
  return Rgb{hue, hue - 2, hue - 4}.each([&](Vec away) {
    constexpr float kRounder = 3 << 22;  // a sum with it has no fraction
    away -= 6 * (away * (1.0f / 6) + kRounder - kRounder);
    return most - chroma * clamped(max(away, -away) - 1);
  });
}

}  // namespace

void Canvas::jitter(Index kind, float factor) const {
  if (factor == (kind == kHue ? 0 : 1)) return;
  if (kind == kBrightness || kind == kContrast) {
    const Vec level = splat(kind == kContrast ? mean_grey(*this) : 0);
    change_pixels(*this, [=](Rgb pixel) { return blended(pixel, level, factor); });
  } else if (kind == kSaturation) {
    change_pixels(*this, [=](Rgb pixel) { return blended(pixel, pixel.grey(), factor); });
  } else if (kind == kHue) {
    change_pixels(*this, [=](Rgb pixel) { return hue_turned(pixel, 6 * factor); });
  }
}

void Canvas::turn_grey() const {
  change_pixels(*this, [](Rgb pixel) { return Rgb{pixel.grey(), pixel.grey(), pixel.grey()}; });
}

}  // namespace tilefuse::TILEFUSE_ISA
