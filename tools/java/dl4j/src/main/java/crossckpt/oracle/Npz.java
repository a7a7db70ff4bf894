package crossckpt.oracle;

import static java.nio.charset.StandardCharsets.US_ASCII;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.LocalDateTime;
import java.util.Arrays;
import java.util.Collections;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.function.DoubleSupplier;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.stream.Collectors;
import java.util.stream.DoubleStream;
import java.util.zip.ZipEntry;
import java.util.zip.ZipFile;
import java.util.zip.ZipOutputStream;
import org.nd4j.linalg.api.buffer.DataType;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.factory.Nd4j;

/** NumPy's .npz files. ND4J has no writer for them. */
public final class Npz {
    private static final byte[] MAGIC = {(byte) 0x93, 'N', 'U', 'M', 'P', 'Y', 1, 0};
    private static final int HEADER_START = MAGIC.length + Short.BYTES;
    private static final Pattern HEADER =
            Pattern.compile("'descr': '(.+?)', 'fortran_order': (True|False), 'shape': \\((.*?)\\)");
    private static final Map<DataType, String> DESCR =
            Map.of(DataType.FLOAT, "<f4", DataType.DOUBLE, "<f8", DataType.LONG, "<i8");
    // Equal arrays give equal files, so remaking a fixture does not show as a change.
    private static final LocalDateTime FIXED_TIME = LocalDateTime.of(2000, 1, 1, 0, 0);

    private Npz() {}

    /** Reads every array as FLOAT, except that float64 stays DOUBLE. */
    public static Map<String, INDArray> read(Path file) throws IOException {
        Map<String, INDArray> arrays = new LinkedHashMap<>();
        try (ZipFile zip = new ZipFile(file.toFile())) {
            for (ZipEntry entry : Collections.list(zip.entries())) {
                arrays.put(entry.getName().replaceFirst("\\.npy$", ""),
                        decode(zip.getInputStream(entry).readAllBytes()));
            }
        }
        return arrays;
    }

    /** Writes each array in its logical shape and in C order, whatever its strides. */
    public static void write(Path file, Map<String, INDArray> arrays) throws IOException {
        try (ZipOutputStream zip = new ZipOutputStream(Files.newOutputStream(file))) {
            for (var array : arrays.entrySet()) {
                ZipEntry entry = new ZipEntry(array.getKey() + ".npy");
                entry.setTimeLocal(FIXED_TIME);
                zip.putNextEntry(entry);
                zip.write(encode(array.getValue()));
            }
        }
    }

    private static INDArray decode(byte[] bytes) {
        ByteBuffer buffer = ByteBuffer.wrap(bytes).order(ByteOrder.LITTLE_ENDIAN);
        int length = Short.toUnsignedInt(buffer.getShort(MAGIC.length));
        Matcher header = HEADER.matcher(new String(bytes, HEADER_START, length, US_ASCII));
        if (!header.find()) {
            throw new IllegalArgumentException("not a plain .npy array");
        }
        buffer.position(HEADER_START + length);
        String descr = header.group(1);
        DoubleSupplier next = switch (descr) {
            case "<f4" -> buffer::getFloat;
            case "<f8" -> buffer::getDouble;
            case "<i4" -> buffer::getInt;
            case "<i8" -> buffer::getLong;
            case "|u1" -> () -> Byte.toUnsignedInt(buffer.get());
            default -> throw new IllegalArgumentException("unsupported dtype " + descr);
        };
        long[] shape = Arrays.stream(header.group(3).split(", ?"))
                .filter(size -> !size.isEmpty()).mapToLong(Long::parseLong).toArray();
        double[] values = DoubleStream.generate(next).limit(Arrays.stream(shape).reduce(1, (a, b) -> a * b)).toArray();
        char order = header.group(2).equals("True") ? 'f' : 'c';
        return Nd4j.createFromArray(values).reshape(order, shape).dup('c')
                .castTo(descr.equals("<f8") ? DataType.DOUBLE : DataType.FLOAT);
    }

    private static byte[] encode(INDArray array) {
        // NumPy has no bfloat16, so both 16-bit types are widened, which is exact.
        DataType type = DESCR.containsKey(array.dataType()) ? array.dataType() : DataType.FLOAT;
        String shape = Arrays.stream(array.shape()).mapToObj(size -> size + ",").collect(Collectors.joining(" "));
        String header = "{'descr': '%s', 'fortran_order': False, 'shape': (%s)}".formatted(DESCR.get(type), shape);
        header += " ".repeat(63 - (HEADER_START + header.length()) % 64) + "\n";
        double[] values = array.castTo(DataType.DOUBLE).dup('c').data().asDouble();
        ByteBuffer buffer = ByteBuffer.allocate(HEADER_START + header.length() + values.length * type.width())
                .order(ByteOrder.LITTLE_ENDIAN);
        buffer.put(MAGIC).putShort((short) header.length()).put(header.getBytes(US_ASCII));
        for (double value : values) {
            switch (type) {
                case DOUBLE -> buffer.putDouble(value);
                case LONG -> buffer.putLong((long) value);
                default -> buffer.putFloat((float) value);
            }
        }
        return buffer.array();
    }
}
