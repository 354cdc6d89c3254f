/* Runs the int16 kernels without Python, so that an emulator can. Prints every output as a hexadecimal float. */
#include <stdio.h>

#include "attention.h"
#include "matmul.h"

enum { ROWS = 29, FEATURES = 1100, WIDTH = 64, GROUPS = 2, DEPTH = DIVIDE_UP(FEATURES, 2 * LANES) * LANES };
enum { KEYS = 150, DIM = 84, PAGES = DIVIDE_UP(KEYS, BLOCK), ROW_BYTES = 2 * DIM + 4 };

int linear(const Weights *weights, const float *inputs, float *out, int64_t rows, int threads);
void quantize_int16_weights(const float *weights, int64_t rows, int64_t features, float *codes, float *scales);

static void draw(float *values, int count) {
    static uint32_t state;
    for (int i = 0; i < count; i++) values[i] = (int32_t)(state = state * 1664525 + 1013904223) * 0x1p-30f;
}

static void print(const char *name, const float *values, int count) {
    for (int i = 0; i < count; i++) printf("%s %a\n", name, values[i]);
}

static void multiply(void) {
    static float values[WIDTH][FEATURES], inputs[ROWS][FEATURES], bias[WIDTH], out[ROWS][WIDTH];
    static float codes[WIDTH][DEPTH], scales[WIDTH][GROUPS];
    static float panels[WIDTH / PANEL_COLUMNS][DEPTH][PANEL_COLUMNS], panel_scales[WIDTH / PANEL_COLUMNS][GROUPS][PANEL_COLUMNS];
    for (int column = 0; column < WIDTH; column++) draw(values[column], FEATURES);
    for (int row = 0; row < ROWS; row++) draw(inputs[row], FEATURES);
    draw(bias, WIDTH);
    memcpy(inputs[0], values[0], sizeof inputs[0]); /* the largest sum */
    inputs[1][7] = values[1][7] = -1e6f;            /* the largest codes */
    quantize_int16_weights((float *)values, WIDTH, FEATURES, (float *)codes, (float *)scales);
    for (int column = 0; column < WIDTH; column++) {
        const int panel = column / PANEL_COLUMNS, lane = column % PANEL_COLUMNS;
        for (int k = 0; k < DEPTH; k++) memcpy(&panels[panel][k][lane], &codes[column][k], sizeof(float));
        for (int group = 0; group < GROUPS; group++) panel_scales[panel][group][lane] = scales[column][group];
    }
    const Weights weights = {(char *)panels, bias, (float *)panel_scales, NULL, WIDTH / PANEL_COLUMNS,
                             FEATURES, DEPTH, WIDTH, INT16};
    for (int rows = 1; rows <= ROWS; rows += rows < 12 ? 1 : ROWS - 12) {
        linear(&weights, (float *)inputs, (float *)out, rows, 2);
        print("matmul", (float *)out, rows * WIDTH);
    }
}

static void attend(void) {
    static float memory[2][PAGES][BLOCK * ROW_BYTES / 4], queries[ROWS][MAX_DIM], sums[ROWS][MAX_DIM];
    Slots slots[2];
    for (int i = 0; i < 2; i++) slots[i] = (Slots){(char *)memory[i], BLOCK * ROW_BYTES, ROW_BYTES, DIM, 16};
    const Layer layer = {slots[0], slots[1], .heads = 1, .num_kv_heads = 1, .window = 100};
    int64_t table[PAGES];
    float row[DIM];
    for (int key = 0; key < KEYS; key++) {
        table[key / BLOCK] = key / BLOCK;
        draw(row, DIM), write_key(&layer.keys, key, 0, row);
        draw(row, DIM), write_value(&layer.values, key, 0, row);
    }
    Softmax softmaxes[ROWS];
    Row rows[ROWS];
    for (int r = 0; r < ROWS; r++) {
        draw(row, DIM);
        queries[r][DIM / 2] = quantize_int16_row(row, DIM, queries[r], LANES) / 8;
        softmaxes[r] = (Softmax){-1e30f, 0};
        rows[r] = (Row){queries[r], NULL, sums[r], &softmaxes[r], 5 * r + 9, 5 * r + 9};
    }
    const Keys keys = {table, 0, 0, KEYS};
    fold_int16_keys(&layer, &keys, &keys, rows, ROWS);
    for (int r = 0; r < ROWS; r++) {
        for (int d = 0; d < DIM; d++) sums[r][d] /= softmaxes[r].total;
        print("attention", sums[r], DIM);
    }
}

int main(void) {
    multiply();
    attend();
}
