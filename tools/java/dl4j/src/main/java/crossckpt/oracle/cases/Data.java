package crossckpt.oracle.cases;

import java.util.Arrays;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.Random;
import java.util.function.ToDoubleFunction;
import java.util.stream.LongStream;
import org.nd4j.linalg.api.buffer.DataType;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.factory.Nd4j;

/** Makes a case's named float32 arrays. */
interface Data {
    Map<String, INDArray> generate(Random random, int rows);

    /** Makes one array. */
    interface Column {
        INDArray generate(Random random, int rows);
    }

    static Data of(Column x, Column y) {
        return named("x", x).and("y", y);
    }

    static Data named(String name, Column column) {
        return (random, rows) -> new LinkedHashMap<>(Map.of(name, column.generate(random, rows)));
    }

    default Data and(String name, Column column) {
        return (random, rows) -> {
            Map<String, INDArray> arrays = generate(random, rows);
            arrays.put(name, column.generate(random, rows));
            return arrays;
        };
    }

    static Column normal(long... shape) {
        return scaled(1, 0, shape);
    }

    /** Normal values, rounded to sixteenths of the deviation so that the files compress. */
    static Column scaled(double deviation, double mean, long... shape) {
        return each(random -> mean + deviation * Math.rint(16 * random.nextGaussian()) / 16, shape);
    }

    static Column integers(int bound, long... shape) {
        return each(random -> random.nextInt(bound), shape);
    }

    static Column oneHot(int classes) {
        return (random, rows) -> {
            float[][] labels = new float[rows][classes];
            for (float[] label : labels) {
                label[random.nextInt(classes)] = 1;
            }
            return Nd4j.createFromArray(labels);
        };
    }

    /** One class at each position, with the classes on axis 1. */
    static Column oneHot(int classes, long... positions) {
        long count = Arrays.stream(positions).reduce(1, (a, b) -> a * b);
        return (random, rows) -> oneHot(classes).generate(random, (int) (rows * count)).reshape(rows, count, classes)
                .permute(0, 2, 1).dup('c')
                .reshape(LongStream.concat(LongStream.of(rows, classes), Arrays.stream(positions)).toArray());
    }

    /** Sequences in which a third of the steps, at the start, in the middle or at the end, are all zero. */
    static Column padded(int features, int steps) {
        return (random, rows) -> normal(features, steps).generate(random, rows)
                .mul(each(draw -> Math.min(draw.nextInt(3), 1), 1, steps).generate(random, rows));
    }

    /** Adds one mask under each of the names: rows of 1 to `steps` real steps, followed by padding. */
    default Data masked(int steps, String... names) {
        return (random, rows) -> {
            Map<String, INDArray> arrays = generate(random, rows);
            float[][] mask = new float[rows][steps];
            for (float[] row : mask) {
                Arrays.fill(row, 0, 1 + random.nextInt(steps), 1);
            }
            Arrays.stream(names).forEach(name -> arrays.put(name, Nd4j.createFromArray(mask)));
            return arrays;
        };
    }

    static Column signs(long... shape) {
        return each(random -> 2 * random.nextInt(2) - 1, shape);
    }

    static Column uniform(double low, double high, long... shape) {
        return each(random -> low + (high - low) * random.nextInt(17) / 16, shape);
    }

    /** Three spiral arms in the plane, taking turns row by row, so that every batch is balanced. */
    static Data spiral() {
        return (random, rows) -> {
            float[][] points = new float[rows][];
            float[][] labels = new float[rows][3];
            for (int row = 0; row < rows; row++) {
                int arm = row % 3;
                double radius = 0.2 + 1.8 * random.nextDouble();
                double angle = 2 * Math.PI * arm / 3 + 2.2 * radius + 0.15 * random.nextGaussian();
                points[row] = new float[] {(float) (radius * Math.cos(angle)), (float) (radius * Math.sin(angle))};
                labels[row][arm] = 1;
            }
            return of((r, n) -> Nd4j.createFromArray(points), (r, n) -> Nd4j.createFromArray(labels))
                    .generate(random, rows);
        };
    }

    private static Column each(ToDoubleFunction<Random> draw, long... rowShape) {
        return (random, rows) -> {
            long[] shape = LongStream.concat(LongStream.of(rows), Arrays.stream(rowShape)).toArray();
            double[] values = new double[(int) Arrays.stream(shape).reduce(1, (a, b) -> a * b)];
            Arrays.setAll(values, i -> draw.applyAsDouble(random));
            return Nd4j.createFromArray(values).reshape(shape).castTo(DataType.FLOAT);
        };
    }
}
